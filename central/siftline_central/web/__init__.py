"""The dashboard and the HTTP API. Pages are shells that their scripts fill from the API."""
