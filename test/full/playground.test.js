import { execFileSync } from "node:child_process";
import { mkdirSync } from "node:fs";
import { chromium } from "playwright-core";
import { expect, onTestFinished, test } from "vitest";
import { startServer } from "../support/server.js";

test("in Chromium: a key, a streamed call, its result, a stop, and text that stays text", async () => {
  const server = await startServer({ apiKeys: ["secret"], threads: 1 });
  const executablePath = execFileSync("which", ["chromium"], { encoding: "utf8" }).trim();
  const browser = await chromium.launch({ executablePath });
  onTestFinished(() => Promise.all([browser.close(), server.close()]));
  const page = await browser.newPage({ viewport: { width: 1100, height: 640 } });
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
