// The server's token. It is kept for this tab only, and out of the address bar.

const KEY = "backchat-token";

export function knownToken() {
  const given = location.hash.match(/^#token=(.*)/)?.[1];
  if (given !== undefined) history.replaceState(null, "", location.pathname + location.search);
  try {
    // Not URLSearchParams, which would turn a token's "+" into a space.
    return given === undefined ? (sessionStorage.getItem(KEY) ?? "") : keepToken(decodeURIComponent(given));
  } catch {
    return given ?? "";
  }
}

export function keepToken(token) {
  try {
    sessionStorage.setItem(KEY, token);
  } catch {
    // With storage blocked, a reload asks again.
  }
  return token;
}
