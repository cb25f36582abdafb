"""The manager: `core` decides, `io` acts, and `loop` joins the two through the journal."""
