"""Uses Django's cache, and a Celery queue with its worker, at `$URI`. Says `ok` after each round, and exits at an error."""

import itertools
import logging
import os
import time

from celery import Celery
from celery.contrib.testing.worker import start_worker
from django.conf import settings
from django.core.cache import cache

URI = os.environ["URI"]
PREFIX = {"global_keyprefix": "{celery}"}

settings.configure(CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": URI}})
queue = Celery(broker=URI, backend=URI, fixups=[])
queue.conf.update(broker_transport_options=PREFIX, result_backend_transport_options=PREFIX)


@queue.task
def double(number: int) -> int:
    return 2 * number


class ExitAtWarning(logging.Handler):
    """Celery would connect again, and only warn."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), flush=True)
        os._exit(1)


def main() -> None:
    carts = {f"cart:{number}": number for number in range(1000)}
    for key, value in carts.items():
        cache.set(key, value, timeout=None)
    cache.set("rounds", 0, timeout=None)
    with start_worker(queue, perform_ping_check=False):
        logging.getLogger().addHandler(ExitAtWarning(logging.WARNING))
        for number in itertools.count(1):
            assert cache.get_many(carts) == carts and cache.incr("rounds") == number
            assert cache.add(f"lock:{number}", True) and cache.delete(f"lock:{number}")
            jobs = [double.delay(number + more) for more in range(3)]
            assert [job.get(timeout=60) for job in jobs] == [2 * (number + more) for more in range(3)]
            print("ok", flush=True)
            time.sleep(0.2)


main()
