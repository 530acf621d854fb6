"""Reading CSV, TSV and Parquet as people save them, and working out what their columns are."""
