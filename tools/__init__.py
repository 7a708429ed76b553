"""Development tools. Not shipped."""
