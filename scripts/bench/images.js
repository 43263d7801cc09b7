// The time to the first token of a question about one image, and of the turn after it.

import { crc32, deflateSync } from "node:zlib";
import { projectorBeside } from "../../dist/models/projector.js";
import { resolveModel } from "../../dist/models/resolve.js";
import { llamaloop, llamaServer, streamOf } from "./servers.js";
import { median } from "./workloads.js";

const [WIDTH, HEIGHT] = [1280, 720];

/** A PNG of a screenshot's size, which differs for each `serial`. */
function picture(serial) {
  const pixels = Buffer.alloc((1 + 3 * WIDTH) * HEIGHT).map((_, i) => {
    const [x, y] = [i % (1 + 3 * WIDTH), Math.floor(i / (1 + 3 * WIDTH))];
    return x && ((x >> 6) * (y >> 5) * (serial + 3) + (x % 3) * 80) & 255;
  });
  const word = (value) => Buffer.from(Uint32Array.of(value).buffer).reverse();
  const chunk = (type, data) => {
    const body = Buffer.concat([Buffer.from(type), data]);
    return [word(data.length), body, word(crc32(body))];
  };
  return Buffer.concat([
    Buffer.from("89504e470d0a1a0a", "hex"),
    ...chunk("IHDR", Buffer.concat([word(WIDTH), word(HEIGHT), Buffer.of(8, 2, 0, 0, 0)])),
    ...chunk("IDAT", deflateSync(pixels)),
    ...chunk("IEND", Buffer.of()),
  ]).toString("base64");
}

async function firstToken(server, messages) {
  const start = performance.now();
  const body = {
    messages,
    max_tokens: 1,
    temperature: 0,
    stream: true,
    stream_options: { include_usage: true },
  };
  let tokens;
  for await (const { usage } of streamOf(`${server.url}/v1/chat/completions`, body))
    tokens = usage?.prompt_tokens ?? tokens;
  return { ms: performance.now() - start, tokens };
}

async function conversations(server, serial) {
  const twoTurns = async (content) => {
    const opening = [{ role: "user", content }];
    const next = [
      ...opening,
      { role: "assistant", content: "Stripes." },
      { role: "user", content: "Of what colour?" },
    ];
    return [await firstToken(server, opening), await firstToken(server, next)];
  };
  const image = { type: "image_url", image_url: { url: `data:image/png;base64,${picture(serial)}` } };
  const [first, second] = await twoTurns([image, { type: "text", text: "What is this?" }]);
  const [, text] = await twoTurns(`${serial}${" word".repeat(first.tokens ?? 0)}`);
  return { first, second, text };
}

export async function images(_, options) {
  const { path } = await resolveModel("smolvlm-256m");
  const [program, ...flags] = options["llama-server"]?.split(" ") ?? [];
  const servers = [llamaloop("llamaloop", path), llamaloop("stock", path, ["--kernels", "stock"])];
  if (program)
    servers.push(llamaServer(program, [...flags, "--jinja", "--mmproj", await projectorBeside(path)], path));
  const runs = servers.map(() => []);
  for (const server of servers) await server.start();
  for (let round = 0; round < Number(options.rounds); round++)
    for (const [i, server] of servers.entries()) runs[i].push(await conversations(server, round));
  for (const [i, server] of servers.entries()) {
    const cell = (turn) => {
      const times = runs[i].map((run) => run[turn].ms);
      return `${median(times).toFixed(0)} ±${((Math.max(...times) - Math.min(...times)) / 2).toFixed(0)} ms`;
    };
    console.log(
      `images: ${server.name}: first token in ${cell("first")} (${runs[i][0].first.tokens} tokens); second turn ${cell("second")}, and after as much text ${cell("text")}`,
    );
    await server.stop();
  }
}
