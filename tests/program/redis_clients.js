// Usage: node redis_clients.js PASSWORD SOCKET. Prints what npm's Redis clients read there, as JSON.
const { createClient } = require("redis");
const Redis = require("ioredis");

const [password, path] = process.argv.slice(2);

async function withNodeRedis(options) {
  const client = await createClient({ ...options, password, socket: { path } }).connect();
  const keys = [];
  for await (const page of client.scanIterator({ MATCH: "user:1*", COUNT: 3 })) keys.push(...page);
  const replies = await Promise.all([
    client.get("user:1"),
    client.get("absent"),
    client.mGet(["user:2", "absent"]),
    client.exists(["user:1", "absent"]),
    client.ttl("user:1"),
    client.dbSize(),
    client.multi().get("user:3").strLen("user:10").type("user:3").exec(),
  ]);
  await client.close();
  return [keys.sort(), ...replies];
}

async function withIoredis() {
  const client = new Redis({ path, password, connectionName: "test" });
  const keys = [];
  for await (const page of client.scanStream({ match: "user:1*", count: 3 })) keys.push(...page);
  const replies = [
    await client.pipeline().get("user:1").get("absent").mget("user:2", "absent").dbsize().exec(),
    await client.multi().get("user:3").strlen("user:10").ttl("absent").exec(),
  ];
  await client.quit();
  return [keys.sort(), ...replies];
}

Promise.all([withNodeRedis({}), withNodeRedis({ RESP: 2 }), withNodeRedis({ RESP: 3 }), withIoredis()])
  .then((results) => console.log(JSON.stringify(results)));
