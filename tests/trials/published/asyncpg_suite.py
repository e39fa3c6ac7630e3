import os

import asyncpg


async def test_falls_back_to_a_primary():
    port = int(os.environ["POSTGRES_PORT"])
    connection = await asyncpg.connect(
        host=["127.0.0.1"] * 2, port=port, user="postgres", ssl=False, target_session_attrs="prefer-standby"
    )
    await connection.close()
