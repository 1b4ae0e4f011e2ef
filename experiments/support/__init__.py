"""What the binaries share: flags, output files, resumable points and figure parts."""
