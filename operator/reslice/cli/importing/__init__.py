"""Other tools' configs as policies. Nothing here does I/O."""
