"""The names that options can take. Nothing is imported here, so that `mptjax --help` can list them at once."""

METHODS = ("smooth", "fit", "pairs", "hybrid")
NETWORKS = ("cnn", "gru", "small-hybrid", "hybrid")
FORMATS = ("csv", "tsv", "parquet", "npz", "h5")
