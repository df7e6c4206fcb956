"""Moves money with prepared statements on one connection, and says `ok` after each transfer."""

import asyncio
import random

import asyncpg


async def main() -> None:
    connection = await asyncpg.connect()
    add = await connection.prepare("UPDATE accounts SET balance = balance + $1 WHERE tenant_id = $2 RETURNING tenant_id")
    note = await connection.prepare("INSERT INTO history (tenant_id) VALUES ($1)")
    while True:
        payer, payee = random.randint(1, 100), random.randint(101, 200)
        async with connection.transaction():
            assert [await add.fetchval(-1, payer), await add.fetchval(1, payee)] == [payer, payee]
            await note.executemany([(payee,)])
        print("ok", flush=True)
        await asyncio.sleep(0.1)


asyncio.run(main())
