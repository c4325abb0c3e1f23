"""Reading tables: CSV, workbooks and Parquet, with one choice of columns for all.

May import: common, datasets.patients, datasets.reading.
"""
