"""The local head: a site's own correction of its release. docs/local-head.md describes it."""
