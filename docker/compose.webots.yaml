# Your own Webots, and the project that holds your worlds and envs.
services:
  simd:
    volumes:
      - ${WEBOTS_HOME:?set it to the folder of your Webots}:/usr/local/webots:ro
      - ${WEBOTS_PROJECT:?set it to the folder of your project}:/srv/project:ro
