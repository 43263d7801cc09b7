// An app of your own that serves the APIs under /llm, and uses the same model itself.

import express from "express";
import { load } from "llamaloop";
import { createApi } from "llamaloop/server";
import { z } from "zod";

const model = await load(process.argv[2]);
const api = createApi(model);
const app = express().use("/llm", api.router);

// A tool without `run` comes back as a proposal.
app.post("/tool-demo", express.json(), async (request, response) => {
  const { toolCalls, finishReason } = await model.chat({
    prompt: request.body?.message ?? "What is the weather in Paris?",
    tools: {
      get_weather: {
        description: "Get the current weather in a city",
        input: z.object({ city: z.string().max(30) }),
      },
    },
    toolChoice: { name: "get_weather" },
  }).result;
  response.json({ toolCalls, finishReason });
});

const server = app.listen(process.env.PORT ?? 3000, "127.0.0.1", () => {
  console.log(`Listening on http://127.0.0.1:${server.address().port}`);
});
server.on("upgrade", api.upgrade);
