"""aiohttp 3.10.10 caches the middleware chain of each handler, and makes a new handler for each 404."""

from aiohttp import web


@web.middleware
async def pass_on(request, handler):
    return await handler(request)


def make_app():
    return web.Application(middlewares=[pass_on])
