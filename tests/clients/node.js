// Moves money with prepared statements on one connection, and says `ok` after each transfer.

const assert = require("node:assert");
const { randomInt } = require("node:crypto");
const { setTimeout } = require("node:timers/promises");
const { Client } = require("pg");

const add = { name: "add", text: "UPDATE accounts SET balance = balance + $1 WHERE tenant_id = $2" };
const note = { name: "note", text: "INSERT INTO history (tenant_id) VALUES ($1)" };

async function main() {
  const client = new Client();
  await client.connect();
  const run = async (statement, ...values) => assert.equal((await client.query({ ...statement, values })).rowCount, 1);
  for (;;) {
    const payee = randomInt(101, 201);
    await client.query("BEGIN");
    await run(add, -1, randomInt(1, 101));
    await run(add, 1, payee);
    await run(note, payee);
    await client.query("COMMIT");
    console.log("ok");
    await setTimeout(100);
  }
}

main();
