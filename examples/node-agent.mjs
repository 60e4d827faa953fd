// An agent in Node.js with no dependency: the whole protocol over plain HTTP.
//   AGENT_REACH_URL=http://127.0.0.1:8080 AGENT_REACH_KEY=... node node-agent.mjs
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const { AGENT_REACH_URL: url = "http://127.0.0.1:8080", AGENT_REACH_KEY: key } = process.env;
const instance = randomUUID(); // New for each process: the server trusts it to know all that it was given.
const holding = new Map(); // Deliveries received and not yet confirmed.

const abilities = [
  {
    name: "reverse_text",
    description: "Reverse a text",
    idempotent: true,
    input_schema: { type: "object", properties: { text: { type: "string" } }, required: ["text"] },
  },
];
const handle = async ({ text }) => ({ text: [...text].reverse().join("") });

async function post(path, body) {
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const response = await fetch(`${url}/v1/agents/${path}`, { method: "POST", headers, body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw Object.assign(new Error(answer.error.message), { status: response.status });
  return answer;
}

async function work({ audit_id, attempt, payload }) {
  holding.set(`${audit_id}/${attempt}`, [audit_id, attempt]);
  const outcome = await handle(payload).then(
    (output) => ({ output }),
    (error) => ({ error: { code: "agent_error", message: String(error) } }),
  );
  while (!(await post(`${instance}/ack`, { audit_id, attempt, ...outcome }).catch(() => null))) await sleep(1000);
  holding.delete(`${audit_id}/${attempt}`);
}

for (;;) {
  let beats;
  try {
    const declaration = { instance, abilities, max_concurrent: 4, holding: [...holding.values()] };
    const { heartbeat_every } = await post("register", declaration);
    const beat = () => post(`${instance}/heartbeat`, { working: [...holding.values()] }).catch(() => null);
    beats = setInterval(beat, heartbeat_every * 1000);
    for (;;) (await post(`${instance}/inbox?wait=20`)).deliveries.forEach(work);
  } catch (error) {
    if ([401, 403, 422].includes(error.status)) throw error;
    console.error(`${error.message}; registering again`);
    await sleep(1000);
  } finally {
    clearInterval(beats);
  }
}
