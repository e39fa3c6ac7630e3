from app import add_pages
from nicegui import Client
from nicegui.testing import user_simulation

from leakguard.testing import check_growth


async def test_a_visit_leaves_nothing():
    async with user_simulation() as user:
        add_pages()

        async def visit():
            assert (await user.http_client.get("/")).status_code == 200
            for client in list(Client.instances.values()):
                client.delete()  # as nicegui does after a minute

        await check_growth(visit)
