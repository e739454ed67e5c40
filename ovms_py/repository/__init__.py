"""Models on disk: pulling and exporting them, and OVMS's config.json and graph.pbtxt."""
