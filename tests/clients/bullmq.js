// Runs jobs through a queue at `$URI`, says `ok` after each, and exits at an error.

const assert = require("node:assert");
const { setTimeout } = require("node:timers/promises");
const { Queue, QueueEvents, Worker } = require("bullmq");

const options = { connection: { url: process.env.URI } };
const queue = new Queue("{mail}", options);
const events = new QueueEvents("{mail}", options);
const worker = new Worker("{mail}", async (job) => 2 * job.data, options);

async function main() {
  for (const part of [queue, events, worker]) {
    part.on("error", assert.ifError);
    part.on("ioredis:close", () => assert.fail("a connection has ended"));
    await part.waitUntilReady();
  }
  for (let number = 1; ; number++) {
    const job = await queue.add("double", number, { delay: number % 2 });
    assert.equal(await job.waitUntilFinished(events, 60000), 2 * number);
    console.log("ok");
    await setTimeout(100);
  }
}

main();
