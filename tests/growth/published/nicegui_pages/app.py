"""nicegui 3.7.1 starts a task that waits for the browser, and leaves it running if an async page returns first."""

from nicegui import ui


def add_pages():
    @ui.page("/")
    async def home():
        ui.label("Hello")
