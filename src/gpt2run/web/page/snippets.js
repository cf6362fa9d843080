// The request as code to paste elsewhere. It never holds the key.

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const indented = (fields) => JSON.stringify(fields, null, 2).replaceAll("\n", "\n  ");

function curl(url, fields, needsKey) {
  return [
    `curl ${shellQuoted(url)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ["-H 'Authorization: Bearer YOUR_KEY'"] : []),
    `-d ${shellQuoted(indented(fields))}`,
  ].join(" \\\n  ");
}

function fetchCall(url, fields, needsKey) {
  // With `<` escaped, a prompt cannot end the script element that this is pasted into.
  const body = indented(fields).replace(/<(?=[/!])/g, "\\u003c");
  const key = needsKey ? ', Authorization: "Bearer YOUR_KEY"' : "";
  return `const response = await fetch(${JSON.stringify(url)}, {
  method: "POST",
  headers: { "Content-Type": "application/json"${key} },
  body: JSON.stringify(${body}),
});
const reply = await response.json();
if (!response.ok) throw new Error(reply.error.message);
console.log(${fields.messages ? "reply.choices[0].message.content" : "reply.text"});`;
}

export const SNIPPETS = { curl, fetch: fetchCall };
