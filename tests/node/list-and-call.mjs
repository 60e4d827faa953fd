// The official TypeScript client: URL KEY REVISION. It calls the first tool that is listed.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, key, revision] = process.argv.slice(2);
const options = revision >= "2026" ? { versionNegotiation: { mode: "auto" } } : {};
const client = new Client({ name: "test", version: "1" }, options);
const requestInit = { headers: { Authorization: `Bearer ${key}` } };
await client.connect(new StreamableHTTPClientTransport(new URL(url), { requestInit }));
const names = (await client.listTools()).tools.map((tool) => tool.name);
const result = await client.callTool({ name: names[0], arguments: { city: "Oslo" } });
console.log(JSON.stringify({ revision: client.getNegotiatedProtocolVersion(), names, output: result.structuredContent }));
await client.close();
