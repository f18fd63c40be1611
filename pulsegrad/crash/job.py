def job_id() -> str | None:
    return None
