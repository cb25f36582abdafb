"""The client: it adds tasks to the journal and reads outcomes from it."""
