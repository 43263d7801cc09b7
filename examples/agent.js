import { load, tool } from "llamaloop";
import { z } from "zod";

const model = await load(process.argv[2]); // a profile, owner/repo, file or folder; or the default
const run = model.chat({
  prompt: "What is the weather in Paris?",
  tools: {
    get_weather: tool({
      description: "Get the current weather in a city",
      input: z.object({ city: z.string().max(30) }),
      run: ({ city }) => `It is 18 degrees and sunny in ${city}.`,
    }),
  },
  temperature: 0,
});
for await (const event of run) {
  if (event.type === "toolCall") console.log(event.name, event.input);
  if (event.type === "text") process.stdout.write(event.text);
}
await model.close();
