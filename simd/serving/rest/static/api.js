const TOKEN_KEY = "simd-token";

export const session = {
  get token() {
    return sessionStorage.getItem(TOKEN_KEY);
  },
  open: (token) => sessionStorage.setItem(TOKEN_KEY, token),
  close: () => sessionStorage.removeItem(TOKEN_KEY),
};

export class Refused extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

// Paths are relative, so that the page also works under a prefix of a reverse proxy.
export async function request(path, { method = "GET", body, signal = AbortSignal.timeout(5000) } = {}) {
  const headers = { Authorization: `Bearer ${session.token}`, "Content-Type": "application/json" };
  const response = await fetch(`v1/${path}`, { method, headers, body, signal });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new Refused(response.status, problem.detail ?? `HTTP status ${response.status}`);
}

export const json = async (path, options) => (await request(path, options)).json();
