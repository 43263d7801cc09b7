import { expect, test } from "vitest";
import { soak } from "../support/soak.js";

test("over ten minutes, memory and handles stay flat after warm-up", { timeout: 700_000 }, async () => {
  const states = await soak(600);
  console.table(states);
  const most = (from, to, key) => Math.max(...states.slice(from, to).map((state) => state[key]));
  expect(most(7, 10, "mib")).toBeLessThan(most(2, 5, "mib") * 1.1);
  expect(most(7, 10, "handles")).toBeLessThan(most(2, 5, "handles") + 10);
});
