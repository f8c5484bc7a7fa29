BUCKET_SECONDS: tuple[float, ...]
