import os

import pytest
import sqlalchemy_app
from sqlalchemy.ext.asyncio import create_async_engine


@pytest.fixture
async def engine():
    engine = create_async_engine(f"postgresql+asyncpg://postgres@127.0.0.1:{os.environ['POSTGRES_PORT']}/postgres")
    async with engine.connect():
        pass
    yield engine
    await engine.dispose()


async def test_counts(engine):
    assert await sqlalchemy_app.count(engine) == 1
