"""The data reader: files to records, records to rows, rows to tokens."""
