// The conversation lives here, and goes to the server whole, so that a lost socket loses nothing.

const $ = (id) => document.getElementById(id);
const EXAMPLE_TOOL = {
  name: "get_weather",
  description: "Get the current weather in a city",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

let items = [];
/** The result field of each call that has not been answered, by call id. */
const unanswered = new Map();
let connection;
let current;

/** Everything from the model or the server goes in as text, never as markup. */
function addBubble(kind, text = "") {
  const bubble = Object.assign(document.createElement("div"), { className: kind, textContent: text });
  $("log").append(bubble);
  bubble.scrollIntoView({ block: "end" });
  return bubble;
}

function setBusy(isBusy) {
  $("send").disabled = $("reset").disabled = isBusy;
  $("stop").disabled = !isBusy;
}

function fail(message) {
  addBubble("error", message);
  setBusy(false);
}

function connect() {
  const key = $("key").value.trim();
  if (connection?.key === key && connection.socket.readyState <= WebSocket.OPEN) return connection;
  connection?.socket.close();
  const encoded = btoa(String.fromCharCode(...new TextEncoder().encode(key))).replace(/=+$/, "");
  const protocols = [
    "llamaloop",
    ...(key ? [`llamaloop.key.${encoded.replaceAll("+", "-").replaceAll("/", "_")}`] : []),
  ];
  const socket = new WebSocket(new URL("v1/responses", location.href).href.replace(/^http/, "ws"), protocols);
  socket.onmessage = ({ data }) => receive(JSON.parse(data));
  socket.onclose = () => {
    if (connection.socket === socket && $("send").disabled)
      fail("No connection. Is the server ready, and the API key right?");
  };
  connection = { key, socket, opened: new Promise((resolve) => socket.addEventListener("open", resolve)) };
  return connection;
}

async function send(event) {
  const { socket, opened } = connect();
  await opened;
  socket.send(JSON.stringify(event));
}

function respond(toolChoice) {
  let tools;
  try {
    tools = [JSON.parse($("tools").value.trim() || "[]")]
      .flat()
      .map((tool) => ({ type: "function", ...(tool.function ?? tool) }));
  } catch (error) {
    return fail(`The tools are not valid JSON: ${error.message}`);
  }
  setBusy(true);
  $("status").textContent = "Reading the prompt…";
  const settings = {
    model: $("model").value.trim(),
    instructions: $("system").value,
    tool_choice: toolChoice,
  };
  send({ type: "response.create", store: false, input: items, tools, ...settings });
}

function askForResult(bubble, { call_id }) {
  const form = document.createElement("form");
  const field = Object.assign(document.createElement("input"), {
    className: "result",
    placeholder: "The tool's result",
    ariaLabel: "Result",
  });
  form.append(
    field,
    Object.assign(document.createElement("button"), { type: "submit", textContent: "Send result" }),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    if ($("send").disabled) return;
    items.push({ type: "function_call_output", call_id, output: field.value });
    form.replaceWith(`\n→ ${field.value}`);
    unanswered.delete(call_id);
    if (unanswered.size === 0) respond($("choice").value === "none" ? "none" : "auto");
  };
  unanswered.set(call_id, form);
  bubble.append(form);
}

function describe({ status, usage, timings }) {
  if (!usage) return "Stopped.";
  const speed = `${usage.output_tokens} tokens at ${timings.predicted_per_second.toFixed(1)} a second`;
  const cache = `${usage.input_tokens_details.cached_tokens} of ${usage.input_tokens} prompt tokens cached`;
  return [speed, cache, ...(status === "incomplete" ? ["cut by the token limit"] : [])].join(" · ");
}

function receive({ type, item, delta, response, error }) {
  if (type === "response.output_item.added") {
    current = item.type === "function_call" ? addBubble("call", `${item.name} `) : addBubble(item.type);
    $("status").textContent = "Writing…";
  } else if (type.endsWith(".delta")) {
    current.append(delta);
    current.scrollIntoView({ block: "end" });
  } else if (type === "response.output_item.done") {
    items.push(item);
    if (item.type === "function_call") askForResult(current, item);
  } else if (type === "response.completed" || type === "response.incomplete") {
    $("status").textContent = describe(response);
    setBusy(false);
  } else if (type === "error") {
    $("status").textContent = "";
    fail(error.message);
  }
}

$("tools").value = JSON.stringify([EXAMPLE_TOOL], null, 2);
$("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = $("message").value.trim();
  if (!content || $("send").disabled) return;
  for (const form of unanswered.values()) form.remove();
  unanswered.clear();
  $("message").value = "";
  items.push({ role: "user", content });
  addBubble("user", content);
  respond($("choice").value);
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("stop").onclick = () => send({ type: "response.cancel" });
$("reset").onclick = () => {
  items = [];
  unanswered.clear();
  $("log").replaceChildren();
  $("status").textContent = "";
};
