"""Forgetting the names of open categories that no stored sample has any more."""

import numpy as np

from siftline_central.store.categories import category_names, save_categories
from siftline_central.store.database import Store
from siftline_common.samples.open_categories import open_places
from siftline_common.schema import from_bytes


class NameSweep:
    """It reads the store, a page in each step, until it has met every name."""

    def __init__(self, store: Store, page: int) -> None:
        self._store = store
        self._page = page
        self._unmet = set(category_names(store))
        self._reached = 0

    def step(self) -> bool:
        """Returns whether it is done."""
        if not self._unmet:
            return True
        store, layout = self._store, self._store.identity.layout
        query = "SELECT position, raw FROM samples WHERE position > ? ORDER BY position LIMIT ?"
        if rows := store.transaction.execute(query, [self._reached, self._page]).fetchall():
            self._reached = rows[-1][0]
            inputs = from_bytes(layout, b"".join(raw for _, raw in rows))
            self._unmet.difference_update(np.unique(inputs[:, open_places(layout)]).tolist())
        if len(rows) < self._page and self._unmet:
            names = category_names(store).items()
            save_categories(store, {code: name for code, name in names if code not in self._unmet})
            self._unmet.clear()
        return not self._unmet
