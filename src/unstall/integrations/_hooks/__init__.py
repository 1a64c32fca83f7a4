"""What keeps a loader whole when a trainer rebuilds it. These modules do not import the loader."""
