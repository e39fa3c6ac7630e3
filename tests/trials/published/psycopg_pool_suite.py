import os

from psycopg_pool import AsyncConnectionPool


async def test_checks_a_connection_before_lending_it():
    address = f"host=127.0.0.1 port={os.environ['POSTGRES_PORT']} user=postgres"
    async with AsyncConnectionPool(address, min_size=1, open=False, check=AsyncConnectionPool.check_connection) as pool:
        await pool.wait()
        async with pool.connection() as connection:
            await connection.execute("select 1")
