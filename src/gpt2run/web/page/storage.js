// What the browser keeps between visits. The API key is never among it.

const keyOf = (name) => `gpt2run ${location.pathname} ${name}`;

export function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(keyOf(name)));
  } catch {
    return null;
  }
}

/** False if storage is full or switched off. */
export function keep(name, value) {
  try {
    localStorage.setItem(keyOf(name), JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function onKeptElsewhere(name, listener) {
  addEventListener("storage", ({ key, newValue }) => {
    if (key === keyOf(name) && newValue) listener(JSON.parse(newValue));
  });
}
