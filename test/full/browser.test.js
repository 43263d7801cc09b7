import { execFileSync } from "node:child_process";
import { mkdirSync } from "node:fs";
import { chromium } from "playwright-core";
import { build } from "vite";
import { expect, onTestFinished, test } from "vitest";
import { MODELS } from "../support/files.js";
import { WEATHER } from "../support/requests.js";
import { startServer } from "../support/server.js";

async function openPage(server) {
  const executablePath = execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath });
  onTestFinished(() => Promise.all([browser.close(), server.close()]));
  return browser.newPage({ viewport: { width: 1100, height: 640 } });
}

test.each(["sse", "websocket"])(
  "the bundled client runs a tool loop from another origin over %s",
  async (transport) => {
    const [server, origin] = [
      await startServer({ apiKeys: ["a/key+with=signs"], threads: 1 }),
      await startServer({ models: { tiny: MODELS.marked } }),
    ];
    onTestFinished(() => origin.close());
    const lib = { entry: "dist/client/index.js", name: "llamaloop", formats: ["iife"] };
    const [{ output }] = await build({ configFile: false, logLevel: "silent", build: { lib, write: false } });
    const page = await openPage(server);
    await page.goto(`${origin.url}/`);
    await page.evaluate(`${output[0].code}; globalThis.llamaloop = llamaloop; 0`);

    async function inPage({ url, transport, input }) {
      const { connect, tool } = globalThis.llamaloop;
      const failure = (run) =>
        run.result.then(undefined, ({ code, name }) => (typeof code === "string" ? code : name));
      const model = connect(url, { transport, apiKey: "a/key+with=signs" });
      const cities = [];
      const { text } = await model.chat({
        prompt: "What is the weather in Oslo?",
        tools: { get_weather: tool({ input, run: ({ city }) => cities.push(city) && "18 degrees" }) },
        toolChoice: { name: "get_weather" },
        maxSteps: 2,
        maxTokens: 60,
        temperature: 0,
      }).result;
      const stopped = await failure(
        model.chat({ prompt: "Write ten chapters.", signal: AbortSignal.timeout(20) }),
      );
      const refused = await failure(connect(url, { transport, apiKey: "wrong" }).chat({ prompt: "Hi" }));
      await model.close();
      return { cities, text, stopped, refused };
    }
    expect(await page.evaluate(inPage, { url: server.url, transport, input: WEATHER.parameters })).toEqual({
      cities: ["Oslo"],
      text: expect.stringMatching(/\w/),
      stopped: "TimeoutError",
      refused: "invalid_api_key",
    });
  },
);

test("the playground: a key, a streamed call, its result, a stop, and text that stays text", async () => {
  const server = await startServer({ apiKeys: ["secret"], threads: 1 });
  const page = await openPage(server);
  const origins = new Set();
  page.on("request", (request) => origins.add(new URL(request.url()).origin));
  await page.goto(`${server.url}/playground`);
  const say = async (text) => {
    await page.fill("#message", text);
    await page.press("#message", "Enter");
  };

  await say("Hi");
  expect(await page.textContent(".error")).toContain("API key");
  await page.fill("#key", "secret");
  await page.click("#reset");
  await page.selectOption("#choice", "required");
  await say("What is the weather in <b>Paris</b>?");
  await page.waitForSelector("#send:enabled");
  expect(await page.textContent(".call")).toMatch(/^get_weather \{"city": ".*"\}/);
  expect(await page.locator("#log b").count()).toBe(0);

  await page.selectOption("#choice", "none");
  for (const field of (await page.locator(".result").all()).reverse()) {
    await field.fill("18 degrees and sunny");
    await field.press("Enter");
  }
  await page.waitForSelector(".message");
  await page.waitForSelector("#send:enabled");
  expect(await page.textContent("#status")).toMatch(
    /tokens at [\d.]+ a second · \d+ of \d+ prompt tokens cached/,
  );
  mkdirSync("build/screenshots", { recursive: true });
  await page.screenshot({ path: "build/screenshots/playground.png" });

  await say("Write a very long story about a lighthouse, in ten chapters.");
  await page.click("#stop");
  await page.waitForSelector("#status:has-text('Stopped')");
  expect([...origins]).toEqual([server.url]);
});
