"""The wire protocol, as docs/protocol.md describes it."""
