declare module 'heddle:scheduler/log@0.1.0' {
  /**
   * Writes a line to the host's log. Output past the host's limit is dropped.
   */
  export function print(line: string): void;
}
