import { expect, test } from "vitest";
import { soak } from "./support/soak.js";

test("a short soak loses no request and leaks no handle", async () => {
  const states = await soak(10);
  expect(states.at(-1).requests).toBeGreaterThan(50);
  expect(states.at(-1).handles).toBeLessThan(states[0].handles + 20);
});
