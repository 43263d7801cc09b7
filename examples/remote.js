import { connect } from "llamaloop/client";

const model = connect(process.argv[2], { transport: "websocket", timeoutMs: 60_000 });
for await (const event of model.chat({
  prompt: "What is the capital of France?",
  temperature: 0,
  maxTokens: 20,
})) {
  if (event.type === "text") process.stdout.write(event.text);
}
await model.close();
