import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    include: process.env.LLAMALOOP_FULL_TESTS ? ["test/**/*.test.js"] : ["test/*.test.js"],
    globalSetup: "test/support/global-setup.js",
    setupFiles: "test/support/own-home.js",
    // A model's threads fill the machine.
    fileParallelism: false,
    testTimeout: 120_000,
    hookTimeout: 300_000,
  },
});
