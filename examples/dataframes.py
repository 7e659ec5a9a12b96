"""pandas, pyarrow and DuckDB on ember:// URLs, with no mount and no emberfs import.

Needs a running cluster, and `pip install pandas pyarrow duckdb`.
"""

from secrets import token_hex

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow.dataset

fs = fsspec.filesystem("ember")
folder = f"ember:///dataframes-{token_hex(4)}"
numbers = np.arange(30_000)
documents = pd.DataFrame(
    {"id": numbers, "language": np.array(["de", "en", "fr"])[numbers % 3], "words": numbers % 500}
)

try:
    documents.to_parquet(f"{folder}/raw", partition_cols=["language"])

    raw = pyarrow.dataset.dataset(fs.glob(f"{folder}/raw/language=en/*"), filesystem=fs)
    print(f"pyarrow counts {raw.count_rows()} English documents")

    database = duckdb.connect()
    database.register_filesystem(fs)
    database.execute(f"""
        COPY (SELECT * FROM '{folder}/raw/*/*.parquet' WHERE words >= 100)
        TO '{folder}/long.parquet'
    """)

    kept = pd.read_parquet(f"{folder}/long.parquet")
    print(f"DuckDB kept {len(kept)} of {len(documents)} documents")

    with fs.transaction:  # Nobody sees either file until both are written.
        kept[kept.id % 10 > 0].to_csv(f"{folder}/final/train.csv.gz", index=False)
        kept[kept.id % 10 == 0].to_csv(f"{folder}/final/test.csv.gz", index=False)
    print(f"pandas reads {len(pd.read_csv(f'{folder}/final/test.csv.gz'))} for testing")
finally:
    if fs.exists(folder):
        fs.rm(folder, recursive=True)
