"""Files that appear whole or not at all, checksums and the cache. No file is a pickle."""
