from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession


async def count(engine):
    async with AsyncSession(engine) as session:
        return await session.scalar(text("select 1"))
