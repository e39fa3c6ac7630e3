"""Sends about 50 requests a second to the service on this machine, for a while: python load.py PORT [SECONDS]"""

import http.client
import itertools
import sys
import time

PATHS = ["/quote", "/order/tea", "/order/milk", "/quote", "/order/unknown"]


def load(port, seconds, paths=PATHS):
    connection, end = http.client.HTTPConnection("127.0.0.1", port, timeout=30), time.monotonic() + seconds
    for path in itertools.cycle(paths):
        connection.request("GET", path)
        connection.getresponse().read()
        if time.monotonic() > end:
            break
        time.sleep(0.015)
    connection.close()


if __name__ == "__main__":
    load(int(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else 10)
