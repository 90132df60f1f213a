"""Raw bytes, cut anywhere, to blocks of whole and cleaned lines."""
