"""The peer of the load benchmark: FastAPI routes that make one statement each, on Shoal's own database.

python -m benchmarks.load.bare_api DATABASE PORT
"""

import sys
from typing import Any

import uvicorn
from fastapi import FastAPI
from sqlalchemy import create_engine, make_url, text

_COLUMNS = "id, name, tenant, state, reason, spec, metrics, submitted_at, started_at, finished_at"


def main(database: str, port: str) -> None:
    url = make_url(database)
    is_sqlite = url.get_backend_name() == "sqlite"
    engine = create_engine(url if is_sqlite else url.set(drivername="postgresql+psycopg"), pool_size=20)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE bare (body TEXT)"))
    app = FastAPI()

    def rows(query: str, **values: object) -> list[dict[str, Any]]:
        with engine.connect() as connection:
            return [dict(row) for row in connection.execute(text(query), values).mappings()]

    @app.post("/v1/jobs")
    def insert(body: dict[str, Any]) -> dict[str, Any]:
        with engine.begin() as connection:
            connection.execute(text("INSERT INTO bare VALUES (:body)"), {"body": str(body)})
        return body

    @app.get("/v1/jobs")
    def newest() -> list[dict[str, Any]]:
        return rows(f"SELECT {_COLUMNS} FROM jobs ORDER BY number DESC LIMIT 100")

    @app.get("/v1/jobs/{job_id}")
    def one(job_id: str) -> dict[str, Any]:
        return rows(f"SELECT {_COLUMNS} FROM jobs WHERE id = :id", id=job_id)[0]

    uvicorn.run(app, port=int(port), access_log=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
