"""Reading tables: text, workbooks and Parquet."""
