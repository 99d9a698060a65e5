"""The only importer of tensorrt and tensorrt_rtx. Importing these modules does not load either: `library.load` does."""
