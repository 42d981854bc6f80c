"""Work that combines methods."""
