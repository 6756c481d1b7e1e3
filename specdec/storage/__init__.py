"""What specdec keeps on disk, under which keys, and how much memory is left."""
