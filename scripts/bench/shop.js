// A shop assistant's tools, and requests with their right calls. The labels are model-labelled.

export const functionTool = (name, description, properties) => ({
  type: "function",
  function: {
    name,
    description,
    parameters: { type: "object", properties, required: Object.keys(properties) },
  },
});
const [text, count] = [{ type: "string" }, { type: "integer" }];

export const TOOLS = [
  functionTool("track_order", "Find where an order is", { order_id: count }),
  functionTool("add_to_cart", "Put a product in the cart", { product: text, quantity: count }),
  functionTool("check_stock", "See whether a store has a product", { product: text, city: text }),
  functionTool("cancel_order", "Cancel an order", { order_id: count }),
];

const PRODUCTS = ["kettle", "umbrella", "backpack", "lamp", "toaster", "blanket", "hammer"];
const CITIES = ["Lyon", "Porto", "Leeds", "Graz", "Turin"];
const WANTED = `${PRODUCTS.join(" ")} teapot ladder pillow scarf wrench candle mirror basket stapler
  helmet skillet tripod doormat colander notebook thermos`.split(/\s+/);
const TOWNS = [...CITIES, "Bergen", "Malaga", "Krakow", "Ghent", "Tartu", "Cork", "Split", "Basel"];
const PHRASINGS = [
  ({ id }) => [`Where is order ${id}?`, "track_order", { order_id: id }],
  ({ product, n }) => [`Add ${n} of the ${product} to my cart.`, "add_to_cart", { product, quantity: n }],
  ({ product, city }) => [`Does the ${city} store have the ${product}?`, "check_stock", { product, city }],
  ({ id }) => [`Please cancel order ${id}.`, "cancel_order", { order_id: id }],
  ({ id }) => [`My parcel, number ${id}, has not come yet.`, "track_order", { order_id: id }],
  ({ product, n }) => [`I'll take the ${product}, ${n} of them.`, "add_to_cart", { product, quantity: n }],
  ({ product, city }) => [`I'm in ${city}. Any ${product} left there?`, "check_stock", { product, city }],
  ({ id }) => [`I no longer want what I bought in ${id}.`, "cancel_order", { order_id: id }],
];

export function shopRequest(i) {
  const values = {
    id: 1000 + ((i * 7919) % 9000),
    n: 2 + (i % 7),
    product: WANTED[(i * 3) % WANTED.length],
    city: TOWNS[i % TOWNS.length],
  };
  const [content, name, expected] = PHRASINGS[i % PHRASINGS.length](values);
  return { content, name, expected };
}

/** About `tokens` of store rules, which start differently for each `variant`, so that no cache has them. */
export function policy(tokens, variant) {
  const rule = (i) =>
    `Aisle ${i} of the ${CITIES[i % 5]} store keeps the ${PRODUCTS[i % 7]} and closes at ${5 + (i % 4)} pm.`;
  return [
    `${variant}: you are a shop assistant.`,
    ...Array.from({ length: Math.max(0, Math.round(tokens / 24)) }, (_, i) => rule(i)),
  ].join("\n");
}
